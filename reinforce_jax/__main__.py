from reinforce_jax.cli import main

raise SystemExit(main())
