#!/usr/bin/env bash
#SBATCH --job-name=t2t-jax
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=12:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

usage() {
  cat <<'END'
Train on a Slurm cluster, with one task for each GPU.

Usage: sbatch [SBATCH OPTION]... launch/slurm.sbatch CONFIG --workdir DIR [TRAIN OPTION]...

Submit from an environment with t2t-jax[cuda,wmt] installed. Every node must see it and DIR.
The default is one node with eight GPUs; keep --ntasks-per-node equal to --gpus-per-node.
Five minutes before its time limit the job saves a checkpoint and returns to the queue.
END
}

die() { echo "slurm.sbatch: $*" >&2; exit 2; }

case ${1-} in
  -h | --help) usage && exit ;;
  "") die "needs CONFIG --workdir DIR; see --help" ;;
esac
[[ ${SLURM_JOB_ID-} ]] || die "submit this file with sbatch; see --help"

# No --gpus-per-task: JAX picks each task's GPU from all of the node's.
status=0
srun ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} t2t-jax train "$@" --device gpu || status=$?

# scancel sends SIGTERM too, but then the job is no longer RUNNING.
if ((status == 143)) && [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
