from skillpurse.cli.main import main

raise SystemExit(main())
