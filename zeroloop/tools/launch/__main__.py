import os
import sys

if __name__ == "__main__":
    root, command, *arguments = sys.argv[1:]
    if command != "start":
        sys.exit(f"error: {command} is not built yet.")
    os.execv(sys.executable, [sys.executable, os.path.join(root, "train.py"), *arguments])
