#!/usr/bin/env python
from portal.cli.main import main

if __name__ == "__main__":
    main()
