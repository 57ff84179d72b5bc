import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tests run side by side, and several start processes of their own.
