#!/bin/bash
#SBATCH --job-name=train --time=10 --output=train-%j.log --open-mode=append
srun python "$1"
