import sys

from cbopt.demo.cli import main

sys.exit(main())
