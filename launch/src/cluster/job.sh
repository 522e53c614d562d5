cd "$folder" || exit
token="$out/slurm/token"
# A line for each learner that was killed, with the number of the start in which it was.
losses="$out/slurm/losses-$SLURM_JOB_ID"
port=$((25000 + SLURM_JOB_ID % 5000))

# Each task comes back here. Slurm's TERM reaches launch itself, and this shell waits for its checkpoint.
if [ "${1:-}" = task ]; then
    trap 'stopping=1' TERM
    if ((SLURM_PROCID < learners)); then
        RANK=$SLURM_PROCID WORLD_SIZE=$learners "$launch" learner --resume --out "$out" \
            --config "$out/slurm/settings.toml" --listen "$listen:$port" --token-file "$token"
        status=$?
        ((status <= 130)) || echo "${SLURM_RESTART_COUNT:-0}" >>"$losses"
        ((SLURM_PROCID > 0)) || echo $status >"$out/slurm/status"
        exit $status
    fi
    # A server starts its own ranks, on the GPUs of the tasks after its first.
    place=$((SLURM_PROCID - first_server))
    ((place >= 0 && place % each_server == 0)) || exit 0
    if ((each_server > 1)); then
        export LOCAL_RANK=$((SLURM_LOCALID / each_server)) LOCAL_WORLD_SIZE=1
        export SLURM_CPUS_PER_TASK=$((SLURM_CPUS_PER_TASK * each_server))
    fi
    for ((start = 0; start <= server_restarts && !stopping; start++)); do
        RANK=$((place / each_server)) "$launch" rollout --connect "$MASTER_ADDR:$port" \
            --token-file "$token" "${server[@]}" && break
    done
    # A lost server must not end the step.
    exit 0
fi

exec >>"$out/slurm/job.log" 2>&1
export MASTER_ADDR=127.0.0.1 listen=127.0.0.1
if ((SLURM_JOB_NUM_NODES > 1)); then
    MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1) listen=0.0.0.0
else
    export NCCL_SOCKET_IFNAME=lo
fi
# This shell is signalled by a cancellation, by a pre-emption that Slurm itself queues again, and at the time limit, if the
# notice was too short for the checkpoint. Slurm may kill it soon after, so that last case is queued again at once.
on_term() {
    ((cancelled++)) || ! scontrol show job "$SLURM_JOB_ID" | grep -q 'JobState=TIMEOUT\|Reason=TimeLimit' ||
        scontrol requeue "$SLURM_JOB_ID"
}
trap on_term TERM
rm -f "$out/slurm/status"
# A server's ranks need the cores of all its tasks.
((each_server == 1)) || export SLURM_CPU_BIND=none
srun --wait=0 --kill-on-bad-exit --label --cpus-per-task="$SLURM_CPUS_PER_TASK" bash "$out/slurm/job.sh" task &
step=$!
# A server that missed the end of the run would go on dialling, and hold the job's nodes.
for ((grace = 10; grace > 0; )); do
    sleep 1
    kill -0 $step 2>/dev/null || break
    [ ! -e "$out/slurm/status" ] || ((--grace)) || kill $step
done
wait $step
status=$(cat "$out/slurm/status" 2>/dev/null || echo 137)

# 130 is a run that saved and stopped.
again=$((status == 130))
if ((status != 0)) && grep -qsx "${SLURM_RESTART_COUNT:-0}" "$losses"; then
    again=$(($(sort -u "$losses" | wc -l) <= learner_restarts))
fi
((cancelled || !again)) || scontrol requeue "$SLURM_JOB_ID"
exit "$status"
