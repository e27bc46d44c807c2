# shellcheck shell=bash
# Lists as for --hosts: n1:2,n2 has the entries n1:2 and n2. relaunch.sh sources it.

has() { [[ ,$1, == *",$2,"* ]]; }

first_of() { echo "${1%%[:,]*}"; }

names_in() { tr , '\n' <<<"$1" | awk -F: 'NF && !seen[$1]++ { print $1 }'; }

is_same_set() { [[ $(tr , '\n' <<<"$1" | sort) == "$(tr , '\n' <<<"$2" | sort)" ]]; }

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
    local host
    for host in $(names_in "$1"); do
        (($(ranks_in "$(entries_of "$2" "$host")") >= $(ranks_in "$(entries_of "$1" "$host")"))) || return 0
    done
    return 1
}
