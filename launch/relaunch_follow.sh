# shellcheck shell=bash disable=SC2034,SC2154 # it shares variables with relaunch.sh
# Decides which hosts a job should have, as they come and go. relaunch.sh sources it.

declare -A streaks # by host: answers in a row, or if negative, polls until the next call
declare -A strikes # by entry: two keep it out
declare -A joined  # the entries of hosts that came to a running job
declare -A refused # changes that have failed, as OLD>NEW
declare -A said
latest=$hosts latest_problem='' steady_polls=0
[[ -f $hostfile ]] || hostfile='' # a pipe can be read only once

say_once() {
    local words=$*
    [[ ${said[$words]:-} ]] || say "$words"
    said[$words]=yes
}

is_barred() { ((${strikes[$1]:-0} >= 2)); }

# strike ENTRY COUNT
strike() {
    strikes[$1]=$((${strikes[$1]:-0} + $2))
    if is_barred "$1"; then
        say "$1 is left out from now on.${hostfile:+ To try it again, remove it from $hostfile for a minute.}"
    fi
}

# The file counts once three polls agree, since it may be half written.
reread_hostfile() {
    local list=$hosts entry
    if [[ $hostfile ]] && ! list=$(read_hostfile "$hostfile"); then
        [[ $list != "$latest_problem" ]] || say_once "The hosts stay as they are: $list"
        latest_problem=$list steady_polls=0
        return
    fi
    [[ $list == "$latest" ]] || steady_polls=0
    latest=$list latest_problem='' steady_polls=$((steady_polls + 1))
    [[ $steady_polls -ge 3 && $list != "$hosts" ]] || return 0
    hosts=$list refused=() said=()
    for entry in "${!strikes[@]}"; do has "$hosts" "$entry" || strikes[$entry]=0; done
}

# Sets `answering` to the job's hosts, and to the listed ones that have answered twice in a row.
call_the_absent() {
    local host streak
    answering=$(names_in "$left" | paste -sd,)
    for host in $(names_in "$latest"); do
        if has "$answering" "$host" || is_barred "$(entries_of "$latest" "$host")"; then continue; fi
        streak=${streaks[$host]:-0}
        if ! is_ringing "$host"; then
            if [[ ${calls[$host]:-} ]]; then
                if hear "$host"; then streak=$((streak + 1)); else streak=-3; fi
            fi
            if ((streak < 0)); then streak=$((streak + 1)); else call "$host" 2>/dev/null; fi
        fi
        streaks[$host]=$streak
        ((streak < 2)) || answering+=,$host
        ((streak != -2)) || say_once "$host does not answer. It can join when it does."
    done
}

# Sets `wanted` to the entries of a list that are `answering` and not barred, with `home` first.
choose_from() {
    local entry newcomer='' own
    wanted=''
    for entry in ${1//,/ }; do
        has "$answering" "${entry%%:*}" || continue
        if has "$left" "$entry"; then
            if is_barred "$entry"; then continue; fi
        # After a failure, newcomers come one at a time, to show which of them it was.
        elif is_barred "$entry" ||
            [[ $newcomer && ${strikes[$entry]:-0}${strikes[$newcomer]:-0} != 00 ]]; then
            entry=$(entries_of "$left" "${entry%%:*}")
        else
            newcomer=$entry
        fi
        [[ -z $entry ]] || wanted+=${wanted:+,}$entry
    done
    if [[ $home ]] && has "$answering" "$home"; then
        own=$(entries_of "$wanted" "$home")
        wanted=$(with_first "$wanted" "${own:-$(entries_of "$left" "$home")}")
    fi
}

# Even if the speed grew with the ranks, they would have to win back the time of a start.
is_nearly_finished() {
    local old new seconds=$1
    old=$(ranks_in "$left")
    new=$(ranks_in "$wanted")
    if [[ $stop_at ]] && { [[ $seconds == none ]] || ((stop_at - SECONDS < seconds)); }; then
        seconds=$((stop_at - SECONDS))
    fi
    [[ $seconds != none ]] && ((seconds * (new - old) <= start_cost * new))
}

is_new_set() { ! is_same_set "$wanted" "$left" && [[ -z ${refused[$left>$wanted]:-} ]]; }

# One poll. If the job should have other hosts, sets `next` to them, and has it save and stop.
follow_the_hosts() {
    local seconds
    reread_hostfile
    call_the_absent
    [[ $start_cost && $steady_polls -ge 3 && -z $next$stop_asked ]] || return 0
    choose_from "$hosts"
    if [[ $(entries_of "$hosts" "$home") ]]; then
        [[ $(first_of "$hosts") == "$home" ]] || say_once "Rank 0 stays on $home, which has the run."
        is_new_set || return 0
    fi
    survey
    is_training || return 0
    if [[ $alive_on != "$home" ]]; then
        say_once "The hosts stay as they are: $alive_on has taken over rank 0, and may lack the data."
        return
    fi
    seconds=$seconds_left
    [[ $(entries_of "$hosts" "$home") ]] || hand_over
    is_new_set || return 0
    if ! takes_ranks_away "$left" "$wanted" && is_nearly_finished "$seconds"; then
        say_once "The job is nearly finished, so it does not start again on $wanted."
        return
    fi
    [[ -z $stop_asked ]] || return 0
    say "Saving, to go on with $wanted."
    next=$wanted
    kill -USR1 "$pid" 2>/dev/null || true
}

# Before a start on `wanted`. Until the run has advanced there, it can go back to `earlier`.
note_newcomers() {
    local entry
    newcomers=''
    for entry in ${wanted//,/ }; do
        if has "$left" "$entry"; then continue; fi
        newcomers+=${newcomers:+,}$entry
        [[ $(entries_of "$left" "${entry%%:*}") ]] || joined[$entry]=yes
    done
    [[ -z $newcomers && $verdict != paused ]] || earlier=$left earlier_trained=$known_trained
}

go_back() {
    local entry count=2
    say "The job could not run on $left. Going on with $earlier."
    refused[$earlier>$left]=yes
    [[ $newcomers != *,* ]] || count=1
    for entry in ${newcomers//,/ }; do
        # A new rank 0, or the loss of another host, is the likelier cause.
        if [[ ${left%%[:,]*} == "${earlier%%[:,]*}" ]] &&
            { [[ -z $silent ]] || has "$silent" "${entry%%:*}"; }; then
            strike "$entry" "$count"
        fi
    done
    home=$(first_of "$earlier") left=$earlier next=$earlier earlier=''
}

# Whether hosts that joined may have caused a loss. They must not use up the job's restarts.
blame_the_joined() {
    local entry host is_explained=''
    for entry in ${left//,/ }; do
        host=${entry%%:*}
        [[ ${joined[$entry]:-} && $host != "$home" ]] || continue
        if [[ -z $silent ]] || has "$silent" "$host"; then
            strike "$entry" 1
            is_explained=yes
        fi
    done
    [[ $is_explained ]]
}
