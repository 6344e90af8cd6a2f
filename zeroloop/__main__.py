from zeroloop.tools.cli import main

main()
