#!/bin/sh
# A tick that submits its own successor, for sites that ban cron. `sh tick.sbatch first` starts the chain,
# and deleting this file ends it.
script=/home/you/.local/share/outerloop/tick.sbatch

submit() {
    [ -f "$script" ] || return 0
    sbatch --job-name=outerloop-tick --time=30 --dependency=singleton --no-requeue --output=/dev/null --chdir=/ "$@" "$script"
}

[ "$1" = first ] && { submit; exit; }

# This job's own variables would change its successor.
for name in $(env | sed -n '/^SLURM_CONF/d; s/^\(SLURM_[A-Z_]*\)=.*/\1/p'); do unset "$name"; done

# The successor goes in first, so that a tick that fails or hangs cannot end the chain.
for try in 1 2 3 4 5 6 7 8 9 10; do
    submit --begin=now+300seconds && break
    sleep 60
done
env PATH=/usr/bin:/bin /home/you/venv/bin/outerloop tick --root /home/you/.local/share/outerloop >>/home/you/.local/share/outerloop/tick.log 2>&1
