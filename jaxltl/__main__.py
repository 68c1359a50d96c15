import sys

from jaxltl.cli.main import main

sys.exit(main())
