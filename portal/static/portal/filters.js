// A link's `data-sets` attribute lists the query parameters that the link sets or removes. On click, its other
// parameters are replaced with the filter form's current values, including those that are not applied yet.
for (const eventType of ["click", "auxclick"]) {
  addEventListener(eventType, ({ target }) => {
    const link = target.closest("a[data-sets]");
    if (!link) return;
    const linkQuery = new URLSearchParams(link.search);
    const formData = new FormData(document.getElementById("filters"));
    const query = new URLSearchParams([...formData].filter(([, value]) => value));
    for (const name of link.dataset.sets.split(" ")) {
      if (linkQuery.has(name)) query.set(name, linkQuery.get(name));
      else query.delete(name);
    }
    link.search = query;
  });
}
