# shellcheck shell=bash disable=SC2034,SC2154 # it shares variables with relaunch.sh
# Watches one start of the job until it has ended. relaunch.sh sources it.

# Sets `verdict` from the summaries that this start wrote, where rank 0 is `alive_on`, and `silent`
# hosts. Under ULFM rank 0 may have moved, and left a summary that says `running` behind.
survey() {
    local host other first
    first=$(first_of "$left") verdict=none alive_on='' silent=''
    call "$first" 2>/dev/null
    for host in $(names_in "$left"); do
        if hear "$host"; then take_answer "$host"; else silent+=${silent:+,}$host; fi
        [[ -z $alive_on ]] || break
        [[ $host == "$first" ]] || continue
        for other in $(names_in "$left" | tail -n +2); do call "$other" 2>/dev/null; done
    done
    [[ $verdict == none ]] || has_begun=yes home=$first
}

take_answer() {
    [[ $rank_0 == absent ]] || alive_on=$1
    [[ $mark != "${marks_before[$1]}" && $verdict =~ ^(none|running|lost)$ ]] || return 0
    verdict=$status known_trained=$trained
    [[ $trained == "$earlier_trained" || $status == failed ]] || earlier='' # the new hosts have proved able
    [[ $status == running && $saved != none && -z $start_cost ]] || return 0
    start_cost=$((SECONDS - started_at))
    [[ $stop_at || $max_time == none ]] || stop_at=$((started_at + max_time))
}

is_running() { kill -0 "$pid" 2>/dev/null; }

# Waits until mpirun has ended, for at most so many seconds.
pause() {
    local until=$((SECONDS + $1))
    while sleep 0.2 || true; do is_running && ((SECONDS < until)) || return 0; done
}

is_training() { [[ $alive_on && $verdict =~ ^(none|running)$ ]]; }

# mpirun can wait for ever for a daemon on a lost host, and MPI_Finalize for a lost rank.
supervise() {
    local deadline=$((SECONDS + start_time)) interval=$((patience / 4 + 1)) due=0 was_seen=''
    while pause $((poll < interval ? poll : interval)) && is_running; do
        follow_the_hosts || true # a Ctrl-C also ends its subshells
        # At every poll until the first checkpoint, to time the start.
        [[ -z $start_cost ]] || ((SECONDS >= due)) || continue
        due=$((SECONDS + interval))
        survey || true
        if is_training || [[ -z $was_seen && $verdict$silent != none ]]; then
            deadline=$((SECONDS + patience)) was_seen=yes
        elif ((SECONDS >= deadline)) && is_running; then
            say "No rank 0 is at work. Ending mpirun."
            kill -TERM "$pid" 2>/dev/null || true
            pause 5
            kill -KILL "$pid" 2>/dev/null || true
        fi
    done
    mpirun_status=0
    wait "$pid" 2>/dev/null || mpirun_status=$?
    pkill -KILL --session "$pid" || true # its ssh to a lost host would wait too
    pid=''
}

# A rank 0 that outlives mpirun holds the run folder, and would turn the next start away.
wait_for_rank_0() {
    local deadline=$((SECONDS + start_time))
    while survey && is_training && ((mpirun_status != 2 && SECONDS < deadline)); do
        sleep 2 || true
    done
}
