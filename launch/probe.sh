#!/usr/bin/env bash
# probe.sh WORKING_DIRECTORY RUN_FOLDER [MIRROR]: what this host knows of a run, for relaunch.sh.
# Prints one line, with `none` for what is not known:
#
#   rank_0        whether the run's rank 0 is `running` here, or `absent`
#   mark          changes whenever summary.json is written
#   status        the summary's. `lost` is a failure of a host, a rank or a link, `paused` a stop by USR1
#   lock          is the same on all hosts that share the folder
#   saved         `yes` if there is a checkpoint. With MIRROR, the checksums of those a run could take
#   trained       seconds, as of the last checkpoint; a new plan would recount the steps
#   seconds_left  of training, at the last epoch's pace
#   max_time      and mirror: the run's settings, wherever the user gave them

cd "$1" 2>/dev/null || cd || exit # as mpirun does
folder=${2/#\~/$HOME}
rank_0=absent mark='' status='' lock='' saved='' seconds_left=''

# The lock is read and not tried: a job that found it taken would refuse to start.
holder=$(cat "$folder/.lock" 2>/dev/null)
[[ -z $holder ]] || read -r lock _ < <(cksum <<<"$holder")
if [[ $holder =~ ^process\ ([0-9]+)\ on\ "$(uname -n)"$ ]]; then
    grep -qsaE 'mpi.train' "/proc/${BASH_REMATCH[1]}/cmdline" && rank_0=running
fi
if summary=$(TZ=UTC0 stat -c '%i %y' "$folder/summary.json" 2>/dev/null && cat "$folder/summary.json"); then
    read -r mark _ < <(cksum <<<"$summary")
    [[ $summary =~ \"status\":\ *\"([a-z]+)\" ]] && status=${BASH_REMATCH[1]}
    [[ $status == failed && $summary =~ --stall_timeout|MPI_ERR_ ]] && status=lost
    [[ $status == stopped && $summary == *'Stopped by SIGUSR1'* ]] && status=paused
fi

if (($# < 3)); then
    [[ ! -e $folder/checkpoint.pt ]] || saved=yes
elif [[ -e $folder/checkpoint.pt ]]; then # which may be another run's, and then hides the mirror's
    read -r saved _ < <(cksum <"$folder/checkpoint.pt")
else
    saved=$(find -H "${3/#\~/$HOME}" -maxdepth 2 -name checkpoint.pt -mmin -60 -exec cksum {} + 2>/dev/null |
        cut -d' ' -f1 | paste -sd,)
fi

number() { [[ $2 =~ \"$1\":\ *([0-9][0-9.e+-]*) ]] && echo "${BASH_REMATCH[1]}"; }
setting() { sed -n "s/^$1 = \"\{0,1\}\([^\"]*\).*/\1/p" "$folder/config.toml" 2>/dev/null; }

row=$(tail -n 1 "$folder/history.jsonl" 2>/dev/null)
if planned=$(number planned_epochs "$summary") && epoch=$(number epoch "$row") &&
    pace=$(number train_seconds "$row"); then
    age=$(($(date +%s) - $(stat -c %Y "$folder/history.jsonl")))
    seconds_left=$(LC_ALL=C awk -v epochs=$((planned - epoch)) -v pace="$pace" -v age="$age" \
        'BEGIN { left = epochs * pace - (age < pace ? age : pace); printf "%.0f", (left > 0 ? left : 0) }')
fi
trained=$(number train_seconds "$summary") max_time=$(setting max_time) mirror=$(setting mirror_path)
max_time=${max_time%.*}
[[ $max_time =~ ^[0-9]+$ ]] || max_time=''
echo "$rank_0 ${mark:-none} ${status:-none} ${lock:-none} ${saved:-none} ${trained:-none}" \
    "${seconds_left:-none} ${max_time:-none} ${mirror:-none}"
