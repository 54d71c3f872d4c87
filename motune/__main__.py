from motune.cli import main

main()
