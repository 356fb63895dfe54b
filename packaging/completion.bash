# Bash completion for roi. Commands, options and choices are read from the command's own help.
# shellcheck shell=bash

_roi_offer() {
	mapfile -t COMPREPLY < <(compgen "$@" -- "$word")
}

# Prints what the option takes: choices with | between, a placeholder, or nothing.
_roi_placeholder() {
	awk -v option="$1" '/^  -/ && $1 == option && $2 != "(default" { print $2 }' <<<"$help"
}

# Prints the index of the first operand before the cursor, if there is one.
_roi_operand() {
	local at
	for ((at = 2; at < COMP_CWORD; at++)); do
		if [[ ${COMP_WORDS[at]} != -* ]]; then
			echo "$at"
			return
		elif [[ ${COMP_WORDS[at + 1]} == = ]]; then
			((at += 2))
		elif [[ -n $(_roi_placeholder "${COMP_WORDS[at]}") ]]; then
			((at += 1))
		fi
	done
}

_roi() {
	local roi=${COMP_WORDS[0]/#\~/$HOME} command=${COMP_WORDS[1]} word=${COMP_WORDS[COMP_CWORD]}
	local option=${COMP_WORDS[COMP_CWORD - 1]} help value operand

	COMPREPLY=()
	if ((COMP_CWORD == 1)) || [[ $command == help ]]; then
		_roi_offer -W "$("$roi" --help | awk '/^Commands:/, /^$/ { if (/^  /) print $1 }')"
		return
	fi
	help=$("$roi" help "$command" 2>/dev/null) || return
	operand=$(_roi_operand)
	if [[ $command =~ ^(run|cluster)$ && -n $operand ]]; then
		if declare -F _command_offset >/dev/null; then _command_offset "$operand"; fi
		return
	fi
	# Bash splits --name=value into three words.
	[[ $option != = ]] || option=${COMP_WORDS[COMP_CWORD - 2]}
	[[ $word != = ]] || word=
	value=$(_roi_placeholder "$option")
	if [[ $value =~ ^[a-z|]+$ ]]; then
		_roi_offer -W "${value//|/ }"
	elif [[ $option == --interface ]]; then
		_roi_offer -W "$(ls /sys/class/net)"
	elif [[ -n $value ]]; then
		[[ $value == FILE ]] || compopt +o default 2>/dev/null
	elif [[ $word == -* ]]; then
		_roi_offer -W "--help $(awk '/^  --/ { print $1 }' <<<"$help")"
	elif [[ $command =~ ^(run|cluster)$ ]]; then
		_roi_offer -c
	else
		_roi_offer -W "$(head -n1 <<<"$help" | grep -oE '[a-z]+(\|[a-z]+)+' | tr '|' ' ')"
	fi
}

complete -o default -F _roi roi
