# shellcheck shell=bash
# Lists as for --hosts: n1:2,n2 has the entries n1:2 and n2. relaunch.sh sources it.
#
# Use one $(...) in a command: bash 5.2 dies if a trapped signal arrives between two.

has() { [[ ,$1, == *",$2,"* ]]; }

first_of() { echo "${1%%[:,]*}"; }

names_in() { tr , '\n' <<<"$1" | awk -F: 'NF && !seen[$1]++ { print $1 }'; }

is_same_set() {
    local sorted
    sorted=$(sort <<<"${1//,/$'\n'}")
    [[ $(sort <<<"${2//,/$'\n'}") == "$sorted" ]]
}

# entries_of LIST HOST
entries_of() {
    local entry found=''
    for entry in ${1//,/ }; do [[ ${entry%%:*} != "$2" ]] || found+=${found:+,}$entry; done
    echo "$found"
}

# with_first LIST ENTRIES: those of one host, in place of any that it has in the list.
with_first() {
    local entry list=$2
    for entry in ${1//,/ }; do [[ ${entry%%:*} == "${2%%[:,]*}" ]] || list+=${list:+,}$entry; done
    echo "$list"
}

ranks_in() { tr , '\n' <<<"$1" | awk -F: 'NF { sum += NF > 1 ? $2 : 1 } END { print sum + 0 }'; }

# takes_ranks_away OLD NEW: from any host.
takes_ranks_away() {
    local host old new
    for host in $(names_in "$1"); do
        old=$(ranks_in "$(entries_of "$1" "$host")")
        new=$(ranks_in "$(entries_of "$2" "$host")")
        ((new >= old)) || return 0
    done
    return 1
}
