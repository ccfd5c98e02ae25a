import sys

from t2t_jax.cli import main

sys.exit(main())
