"""`python -m refllm`."""

from refllm.cli.main import main

raise SystemExit(main())
