"""HTTP primitives shared by the gateway and the views: raw messages, problem details and error handlers."""
