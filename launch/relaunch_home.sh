# shellcheck shell=bash disable=SC2034,SC2154 # it shares variables with relaunch.sh
# Keeps rank 0 with the run when the hosts change. relaunch.sh sources it.

# Takes `home` out of `wanted`, if another host shares the run folder or has mirrored it.
hand_over() {
    local others host own_lock=$lock own_mirror=$mirror change
    others=$(tr , '\n' <<<"$wanted" | tail -n +2 | paste -sd,)
    for host in $(names_in "$others"); do
        change=$(with_first "$others" "$(entries_of "$others" "$host")")
        if [[ ${refused[$left>$change]:-} ]] || ! probe "$host"; then continue; fi
        if [[ $lock == "$own_lock" ]] ||
            [[ $own_mirror != none && $saved == none && $(entries_of "$left" "$host") ]]; then
            wanted=$change
            return
        fi
        refused["$left>$change"]=yes
    done
    say_once "Rank 0 stays on $home, which has the run. Another host would need the data," \
        "and the same run folder or its mirror."
}

# Once the job has saved: whether the next rank 0 will find that very checkpoint.
has_the_checkpoint() {
    local own
    probe "$home" && probe "$home" "$mirror" && own=$saved && probe "$1" "$mirror" &&
        [[ $own != none ]] && has "$saved" "$own"
}

# Sets `wanted` after a planned stop, which must not cost the run.
prepare_the_change() {
    local deadline=$((SECONDS + patience)) old_home=$home
    until probe "$home" || [[ $stop_asked ]] || ((SECONDS >= deadline)); do sleep 2 || true; done
    call_the_roll "$next"
    [[ $(first_of "$next") == "$home" ]] || home=''
    choose_from "$next"
    home=$old_home
    [[ $(first_of "$wanted") != "$home" ]] && has "$answering" "$home" || return 0
    if [[ $wanted ]] && has_the_checkpoint "$(first_of "$wanted")"; then
        home=$(first_of "$wanted")
        say "Rank 0 moves to $home, which has the checkpoint."
    else
        say "Rank 0 stays on $home: $(first_of "$next") does not have the last checkpoint."
        refused["$left>$next"]=yes
        choose_from "$next"
    fi
}
