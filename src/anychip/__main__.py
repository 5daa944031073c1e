import sys

from anychip.cli import main

sys.exit(main())
