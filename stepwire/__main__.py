from stepwire.srun.entry import main

main()
