cd "$folder" || exit
token="$out/slurm/token"
port=$((25000 + SLURM_JOB_ID % 5000))

# Each task comes back here. Slurm's TERM reaches launch itself, and this shell waits for its checkpoint.
if [ "${1:-}" = task ]; then
    trap 'stopping=1' TERM
    if ((SLURM_PROCID < learners)); then
        RANK=$SLURM_PROCID WORLD_SIZE=$learners "$launch" learner --resume --out "$out" \
            --config "$out/slurm/settings.toml" --listen "$listen:$port" --token-file "$token"
        status=$?
        ((SLURM_PROCID > 0)) || echo $status >"$out/slurm/status"
        exit $status
    fi
    for ((start = 0; start <= server_restarts && !stopping; start++)); do
        RANK=$((SLURM_PROCID - learners)) "$launch" rollout --connect "$MASTER_ADDR:$port" \
            --token-file "$token" "${server[@]}" && break
    done
    # A lost server must not end the step.
    exit 0
fi

exec >>"$out/slurm/job.log" 2>&1
export MASTER_ADDR=127.0.0.1 listen=127.0.0.1
if ((SLURM_JOB_NUM_NODES > 1)); then
    MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1) listen=0.0.0.0
fi
# Only a cancellation, or a pre-emption that Slurm itself queues again, signals this shell.
trap 'cancelled=1' TERM
rm -f "$out/slurm/status"
srun --kill-on-bad-exit --label --cpus-per-task="$SLURM_CPUS_PER_TASK" bash "$out/slurm/job.sh" task
status=$(cat "$out/slurm/status" 2>/dev/null || echo 137)

# 130 is a run that saved and stopped. Anything above is a lost learner.
if ((!cancelled && (status == 130 || (status > 130 && SLURM_RESTART_COUNT < learner_restarts)))); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
