# shellcheck shell=bash disable=SC2034,SC2154 # it shares variables with relaunch.sh
# Runs probe.sh on hosts, side by side, so that a silent one holds up no other. relaunch.sh sources it.

read -ra ssh <<<"${PRTE_MCA_plm_ssh_agent:-${OMPI_MCA_plm_rsh_agent:-ssh -o BatchMode=yes}}"
declare -A calls # the process that is asking each host
answers=$(mktemp -d)
trap 'for host in "${!calls[@]}"; do hang_up "$host"; done; rm -rf "$answers"' EXIT

# call HOST [MIRROR]: does not wait for the answer.
call() {
    local shell=(bash -c) words
    hang_up "$1"
    [[ $1 == localhost || $1 == "$HOSTNAME" || $1 == "${HOSTNAME%%.*}" ]] || shell=("${ssh[@]}" "$1")
    printf -v words '%q ' bash -s -- "$PWD" "$save_path" "${@:2}"
    mkdir -p "$answers" # a long job outlives a cleaning of /tmp
    rm -f "$answers/$1"
    timeout -k 1 20 "${shell[@]}" "$words" <"$launch_folder/probe.sh" >"$answers/$1" &
    calls[$1]=$!
}

is_ringing() { [[ ${calls[$1]:-} ]] && kill -0 "${calls[$1]}" 2>/dev/null; }

hang_up() {
    if is_ringing "$1"; then kill "${calls[$1]}" 2>/dev/null || true; fi
    calls[$1]=''
}

# Waits for a host that was called, and sets the variables that probe.sh lists. Fails if it is silent.
hear() {
    local answer
    while is_ringing "$1"; do wait "${calls[$1]}" || true; done # a signal ends `wait`
    calls[$1]=''
    answer=$(tail -n 1 "$answers/$1" 2>/dev/null) # a login shell may print a greeting
    [[ $answer =~ ^(running|absent)\  ]] || return
    read -r rank_0 mark status lock saved trained seconds_left max_time mirror <<<"$answer"
}

probe() { call "$@" 2>/dev/null && hear "$1"; }
