from calibrant.cli import main

raise SystemExit(main())
