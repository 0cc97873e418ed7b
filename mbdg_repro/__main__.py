from mbdg_repro.cli import main

main()
