# shellcheck shell=bash
# Runs the launcher, and exits with the job's true status. common.sh sources it.
#
# After a lost host or link, mpirun can exit with 0 or wait for ever. So the ranks report on their
# standard output that they run, and how they end. That works from any host, with no shared disk.
# Standard error is left alone: the progress bar finds the terminal by it.

ending_seconds=${MPI_TRAIN_ENDING_SECONDS:-20} # for the launcher, once the job has ended

run_supervised() {
    local pid job_status='' launcher_status=0 deadline=''
    trap true PIPE # a reader that leaves must not end the job
    trap 'signal_launcher USR1' USR1
    trap 'signal_launcher TERM' TERM HUP
    trap 'deadline=$((SECONDS + 3))' INT # a terminal has sent it to the launcher too
    # The launcher waits for a word, since bash closes the pipes of a coprocess that has ended.
    exec 4<&0
    coproc { read -r && exec "$@" <&4 4<&-; }
    pid=$!
    exec 3<&"${COPROC[0]}"
    echo >&"${COPROC[1]}"
    follow_output
    while kill -0 "$pid" 2>/dev/null; do
        end_launcher_if_late
        sleep 0.1 || true
    done
    wait "$pid" 2>/dev/null || launcher_status=$?
    if [[ $job_status == running ]] && ((launcher_status == 0)); then
        echo "${0##*/}: the job did not finish: a host, a rank or a link was lost." \
            "The same command continues a run." >&2
        exit 1
    fi
    [[ $job_status =~ ^[0-9]+$ ]] || exit "$launcher_status"
    exit "$job_status"
}

# Until the pipe closes or the launcher ends, since an ssh to a lost host can hold the pipe open.
follow_output() {
    local line='' part result
    while true; do
        part='' result=0
        IFS= read -r -t 1 -u 3 part || result=$?
        line+=$part
        if ((result == 0)); then
            take_line "$line"
            line=''
        elif ((result <= 128)) || ! kill -0 "$pid" 2>/dev/null; then
            break
        fi
        end_launcher_if_late
    done
    printf '%s' "$line" 2>/dev/null || true
}

take_line() {
    if [[ ! $1 =~ mpi_train\ status:\ (running|[0-9]+)[[:space:]]*$ ]]; then
        printf '%s\n' "$1" 2>/dev/null || true
    elif [[ ${job_status:-running} == running ]]; then
        job_status=${BASH_REMATCH[1]}
        [[ $job_status == running ]] || deadline=$((SECONDS + ending_seconds))
    fi
}

signal_launcher() { kill "-$1" "${pid:-}" 2>/dev/null || true; }

end_launcher_if_late() {
    [[ $deadline ]] && ((SECONDS >= deadline)) || return 0
    if ((SECONDS < deadline + 5)); then
        [[ ${was_asked_to_end:-} ]] || signal_launcher TERM
        was_asked_to_end=yes
    else
        pkill -KILL --parent "$pid" || true
        signal_launcher KILL
    fi
}
