import sys

from pallas_kernels.cli import main

sys.exit(main())
