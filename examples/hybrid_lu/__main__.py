import importlib
import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(__file__).resolve().parent
    if not __package__:  # run as a folder, which Python then takes for a place to find top-level modules
        sys.path[0] = str(folder.parent)
    sys.exit(importlib.import_module(f"{__package__ or folder.name}.cli").main())
