from s1rt.cli import main

main()
