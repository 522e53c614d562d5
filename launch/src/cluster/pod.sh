# Runs its arguments once for each of a pod's learners. Unlike torchrun, it gives them all the pod's time to save,
# and ends with their own status.
trap 'was_signalled=1; kill -TERM "${learners[@]}"' TERM
for ((own = 0; own < LOCAL_WORLD_SIZE; own++)); do
    LOCAL_RANK=$own RANK=$((RANK * LOCAL_WORLD_SIZE + own)) "$@" &
    learners+=($!)
done
for learner in "${learners[@]}"; do
    for ((was_signalled = 1; was_signalled; )); do
        was_signalled=0
        wait "$learner"
        ended=$?
    done
    ((status)) || status=$ended
done
exit "$status"
