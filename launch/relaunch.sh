#!/usr/bin/env bash
# Runs a job, and starts it again on the hosts that still answer when a host, a rank or a link fails.
#   launch/relaunch.sh launch/tcp.sh --hosts n1,n2,n3 --save_path results --mirror_path mirror
#
# It judges by summary.json, since Open MPI 5 can report success for a job that lost a host.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"

usage() {
    cat <<END
Usage: $0 [options] SCRIPT --hosts LIST [SCRIPT's options] --save_path FOLDER [flags]

  --restarts N     The most restarts. Default: 3.
  --patience S     End mpirun when no host has shown rank 0 at work for S seconds. Default: 120.
  --start-time S   The same, before rank 0 has first been seen. Default: 900.

Exit status: 0 finished, 75 stopped on request, 2 bad input, 1 anything else.
END
}

restarts=3 patience=120 start_time=900
while [[ ${1:--h} == -* ]]; do
    case ${1:--h} in
    --restarts) restarts=${2:-} ;;
    --patience) patience=${2:-} ;;
    --start-time) start_time=${2:-} ;;
    -h | --help) usage && exit ;;
    *) refuse "unknown option $1. The launch script comes before its own options." ;;
    esac
    [[ ${2:-} =~ ^(0|[1-9][0-9]*)$ ]] || refuse "$1 needs a whole number"
    shift 2
done
job=("$@")
read_options "${job[@]:1}"
[[ -z $dry_run ]] || exec "${job[@]}"
[[ $hosts ]] || refuse "the launch script needs --hosts or --hostfile."

save_path='' previous=''
for word in "${arguments[@]}"; do
    [[ $previous != --save[_-]path ]] || save_path=$word
    [[ $word != --save[_-]path=* ]] || save_path=${word#*=}
    previous=$word
done
[[ $save_path ]] || refuse "give --save_path on the command line, so that summary.json can be found."

read -ra ssh <<<"${PRTE_MCA_plm_ssh_agent:-${OMPI_MCA_plm_rsh_agent:-ssh -o BatchMode=yes}}"
declare -A marks_before # by host
stop_asked='' has_begun='' pid=''

say() { echo "relaunch.sh: $*" >&2; }

# Sets rank_0, mark and status from a host. Fails if it does not answer.
probe() {
    local shell=(bash -c) words answer
    [[ $1 == localhost || $1 == "$HOSTNAME" || $1 == "${HOSTNAME%%.*}" ]] || shell=("${ssh[@]}" "$1")
    printf -v words '%q ' bash -s -- "$PWD" "$save_path"
    answer=$(timeout -k 1 20 "${shell[@]}" "$words" <"$launch_folder/probe.sh") || return
    read -r rank_0 mark status <<<"${answer##*$'\n'}" # a login shell may print a greeting
}

# Sets `left` to the hosts that answer, and notes their summaries, which are all stale from now on.
call_the_roll() {
    local entry host
    left='' marks_before=()
    for entry in ${hosts//,/ }; do
        host=${entry%%:*}
        if probe "$host"; then
            left+=${left:+,}$entry marks_before[$host]=$mark
        else
            say "$host does not answer."
        fi
    done
}

# Sets `verdict` from the summaries that this start wrote, `is_alive`, and `silent` hosts.
# Under ULFM rank 0 may have moved, and left a summary that says `running` behind.
survey() {
    local entry host
    verdict=none is_alive='' silent=''
    for entry in ${left//,/ }; do
        host=${entry%%:*}
        probe "$host" 2>/dev/null || { silent=yes && continue; }
        if [[ $mark != "${marks_before[$host]}" && $verdict =~ ^(none|running|lost)$ ]]; then
            verdict=$status
        fi
        [[ $verdict == none ]] || has_begun=yes
        [[ $rank_0 == absent ]] || { is_alive=yes && break; }
    done
}

is_running() { kill -0 "$pid" 2>/dev/null; }

# Waits until mpirun has ended, for at most so many seconds.
pause() {
    local until=$((SECONDS + $1))
    while is_running && ((SECONDS < until)); do sleep 0.2 || true; done
}

is_training() { [[ $is_alive && $verdict =~ ^(none|running)$ ]]; }

# mpirun can wait for ever for a daemon on a lost host, and MPI_Finalize for a lost rank.
supervise() {
    local deadline=$((SECONDS + start_time)) was_seen=''
    while pause $((patience / 4 + 1)) && is_running; do
        survey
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

# Only USR1 leaves the ranks time to save.
trap 'stop_asked=yes; kill -USR1 "$pid" 2>/dev/null || true' USR1 TERM INT HUP

for ((start = 0; start <= restarts; start++)); do
    call_the_roll
    [[ $left ]] || break
    [[ -z $stop_asked ]] || exit 75
    ((start == 0)) || say "Restart $start of $restarts, on $left."
    [[ ${left%%[:,]*} == "${hosts%%[:,]*}" ]] ||
        say "Rank 0 moves. The run starts afresh unless its folder is shared or mirrored."
    # A restart ignores --overwrite, which is right only once the old run has been moved aside.
    export MPI_TRAIN_HOSTS_LEFT=$left MPI_TRAIN_RESTARTS=0
    [[ -z $has_begun ]] || MPI_TRAIN_RESTARTS=$start
    # In a session of its own, a Ctrl-C does not reach mpirun, which would kill the ranks at once.
    setsid "${job[@]}" &
    pid=$!
    supervise
    wait_for_rank_0
    case $verdict in
    finished) exit 0 ;;
    stopped) exit 75 ;;
    esac
    [[ -z $stop_asked ]] || exit 75
    ((mpirun_status != 2)) || exit 2
    # A job that failed by itself, or never began though all was well, would only do so again.
    if [[ $verdict == failed || ($verdict == none && -z $silent && $mpirun_status -lt 128) ]]; then
        say "No lost host, rank or link explains the failure, so the job is not repeated."
        exit 1
    fi
done
say "Giving up. The same command continues from the last checkpoint."
exit 1
