#!/usr/bin/env bash
# Runs a job, and starts it again on the hosts that still answer when a host, a rank or a link fails.
# When a listed host begins to answer, or the host file changes, the job saves and goes on with those.
#   launch/relaunch.sh launch/tcp.sh --hosts n1,n2,n3 --save_path results --mirror_path mirror
#
# It judges by summary.json, since Open MPI 5 can report success for a job that lost a host.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"

usage() {
    cat <<END
Usage: $0 [options] SCRIPT --hosts LIST [SCRIPT's options] --save_path FOLDER [flags]

With --hostfile FILE in place of --hosts, edit the file to add and remove hosts while the job runs.

  --restarts N     The most restarts after losses. A change of hosts is not one. Default: 3.
  --poll S         Seconds between looks at the host file and at absent hosts. Default: 3.
  --patience S     End mpirun when no host has shown rank 0 at work for S seconds. Default: 120.
  --start-time S   The same, before rank 0 has first been seen. Default: 900.

Exit status: 0 finished, 75 stopped on request, 2 bad input, 1 anything else.
END
}

restarts=3 poll=3 patience=120 start_time=900
while [[ ${1:--h} == -* ]]; do
    case ${1:--h} in
    --restarts) restarts=${2:-} ;;
    --poll) poll=${2:-} ;;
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

# shellcheck source=launch/relaunch_lists.sh
source "$launch_folder/relaunch_lists.sh"
# shellcheck source=launch/relaunch_calls.sh
source "$launch_folder/relaunch_calls.sh"
# shellcheck source=launch/relaunch_watch.sh
source "$launch_folder/relaunch_watch.sh"
# shellcheck source=launch/relaunch_follow.sh
source "$launch_folder/relaunch_follow.sh"
# shellcheck source=launch/relaunch_home.sh
source "$launch_folder/relaunch_home.sh"

declare -A marks_before # by host
stop_asked='' has_begun='' pid='' stop_at='' known_trained=none
left=''    # the hosts of the job
home=''    # the one that has the run folder
next=''    # those of a planned start
earlier='' earlier_trained=none # those to go back to, until the run has advanced on new ones

say() { echo "relaunch.sh: $*" >&2; }

# Sets `answering`, and notes those hosts' summaries, which are all stale from now on.
call_the_roll() {
    local host first_mark=''
    answering='' marks_before=() streaks=()
    for host in $(names_in "$home,$1"); do call "$host"; done
    for host in $(names_in "$home,$1"); do
        hear "$host" || { say "$host does not answer." && continue; }
        answering+=${answering:+,}$host marks_before[$host]=$mark first_mark=${first_mark:-$mark}
        [[ $left || $saved == none || $mark == "$first_mark" ]] ||
            say "$host has a run of its own in $save_path. To continue that one, list $host first."
    done
}

leave() {
    [[ $1 == 0 || -z $home || $(first_of "$hosts") == "$home" ]] ||
        say "The run is on $home. List that host first to continue it."
    exit "$1"
}

# Only USR1 leaves the ranks time to save.
trap 'stop_asked=yes; kill -USR1 "$pid" 2>/dev/null || true' USR1 TERM INT HUP

losses=0
for ((start = 0; losses <= restarts; start++)); do
    if [[ $next ]]; then
        prepare_the_change
    else
        call_the_roll "$hosts"
        choose_from "$hosts"
    fi
    [[ $wanted ]] || break
    [[ -z $stop_asked ]] || leave 75
    [[ -z $left || $next ]] || say "Restart $losses of $restarts, on $wanted."
    [[ $(first_of "$wanted") == "${home:-${hosts%%[:,]*}}" ]] ||
        say "Rank 0 moves. The run starts afresh unless its folder is shared or mirrored."
    [[ -z $has_begun || $wanted == "$left" ]] || note_newcomers
    left=$wanted next='' started_at=$SECONDS start_cost='' time_limit=()
    # --max_time is for all starts together. Of a repeated flag, the last counts.
    [[ -z $stop_at ]] || time_limit=(--max_time $((stop_at > SECONDS ? stop_at - SECONDS : 1)))
    # A restart ignores --overwrite, which is right only once the old run has been moved aside.
    export MPI_TRAIN_HOSTS_LEFT=$left MPI_TRAIN_RESTARTS=0
    [[ -z $has_begun ]] || MPI_TRAIN_RESTARTS=$start
    # In a session of its own, a Ctrl-C does not reach mpirun, which would kill the ranks at once.
    setsid "${job[@]}" ${time_limit[@]+"${time_limit[@]}"} &
    pid=$!
    supervise
    wait_for_rank_0
    [[ $verdict != finished ]] || leave 0
    [[ -z $stop_asked && $verdict != stopped ]] || leave 75
    if [[ $verdict == paused ]]; then
        [[ $next && (-z $stop_at || $SECONDS -lt $stop_at) ]] || leave 75
        earlier=''
        continue
    fi
    next=''
    if [[ $earlier ]]; then
        go_back
        continue
    fi
    ((mpirun_status != 2)) || leave 2
    # A job that failed by itself, or never began though all was well, would only do so again.
    if [[ $verdict == failed || ($verdict == none && -z $silent && $mpirun_status -lt 128) ]]; then
        say "No lost host, rank or link explains the failure, so the job is not repeated."
        leave 1
    fi
    blame_the_joined || losses=$((losses + 1))
done
say "Giving up. The same command continues from the last checkpoint."
leave 1
