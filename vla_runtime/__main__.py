import sys

from vla_runtime.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
