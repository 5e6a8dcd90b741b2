package deduphttp

import (
	"bytes"
	"encoding/json"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// All text here has passed json.Valid, which also limits its depth.
//
// To decode and encode again would not do. That drops repeated members, and turns
// all that is not UTF-8 into U+FFFD, so different requests would become the same.

// appendJSON appends a canonical form of the first value in text, and returns what follows it.
func appendJSON(data, text []byte) (_, rest []byte) {
	switch text = skipSpace(text); text[0] {
	case '{':
		return appendObject(data, text)
	case '[':
		data = append(data, '[')
		for text = skipSpace(text[1:]); text[0] != ']'; text = skipComma(text) {
			data, text = appendJSON(data, text)
		}
		return append(data, ']'), text[1:]
	case '"':
		return appendString(data, text)
	}
	end := bytes.IndexAny(text, ",]} \t\r\n")
	if end < 0 {
		end = len(text)
	}
	if first := text[0]; first == 't' || first == 'f' || first == 'n' {
		return append(data, first), text[end:]
	}
	return appendSized(append(data, '#'), canonicalNumber(string(text[:end]))), text[end:]
}

// appendObject appends a hash, so that deep nesting is not copied once for each level.
func appendObject(data, text []byte) (_, rest []byte) {
	type span struct{ name, value, end int }
	start, members := len(data), make([]span, 0, 16)
	for text = skipSpace(text[1:]); text[0] != '}'; text = skipComma(text) {
		member := span{name: len(data)}
		data, text = appendString(data, text)
		member.value = len(data)
		data, text = appendJSON(data, skipSpace(text)[len(":"):])
		member.end = len(data)
		members = append(members, member)
	}
	// Of two members with one name, the order decides which a handler gets.
	slices.SortStableFunc(members, func(a, b span) int { return bytes.Compare(data[a.name:a.value], data[b.name:b.value]) })
	sorted := len(data)
	for _, member := range members {
		data = append(data, data[member.name:member.end]...)
	}
	digest := sum(data[sorted:])
	return append(append(data[:start], '{'), digest...), text[1:]
}

func appendString(data, text []byte) (_, rest []byte) {
	end, escaped := 1, false
	for ; text[end] != '"'; end++ {
		if text[end] == '\\' {
			end, escaped = end+1, true
		}
	}
	literal, rest := text[:end+1], text[end+1:]
	if !escaped {
		return appendText(data, literal[1:end]), rest
	}
	var decoded string
	_ = json.Unmarshal(literal, &decoded) // it is valid
	// Each U+FFFD that was not written as such stands for something that is lost.
	meant := bytes.Count(literal, []byte("\ufffd")) + bytes.Count(bytes.ToLower(bytes.ReplaceAll(literal, []byte(`\\`), []byte("/"))), []byte(`\ufffd`))
	if strings.Count(decoded, string(utf8.RuneError)) > meant {
		return appendSized(append(data, 'r'), literal), rest
	}
	return appendText(data, decoded), rest
}

// canonicalNumber is exact, where a float64 would confuse two ids of 19 digits.
// It gives 12.50, 12.5 and 1.25e1 as "125e-1".
func canonicalNumber(number string) string {
	mantissa, exponent := number, int64(0)
	if at := strings.IndexAny(number, "eE"); at >= 0 {
		var err error
		if exponent, err = strconv.ParseInt(number[at+1:], 10, 32); err != nil {
			return number
		}
		mantissa = number[:at]
	}
	unsigned := strings.TrimPrefix(mantissa, "-")
	whole, fraction, _ := strings.Cut(unsigned, ".")
	digits := strings.TrimLeft(whole+fraction, "0")
	significant := strings.TrimRight(digits, "0")
	if significant == "" {
		return "0"
	}
	exponent += int64(len(digits) - len(significant) - len(fraction))
	return mantissa[:len(mantissa)-len(unsigned)] + significant + "e" + strconv.FormatInt(exponent, 10)
}

// findMember returns the value at a name or at a dotted path, or nil if that is missing or null.
func findMember(text []byte, name string) ([]byte, error) {
	var members map[string]json.RawMessage
	if json.Unmarshal(text, &members) != nil {
		return nil, nil // not an object
	}
	outer, inner, nested := strings.Cut(name, ".")
	if _, literal := members[name]; literal {
		outer, nested = name, false
	}
	value, found := members[outer]
	for other := range members {
		// encoding/json would take either.
		if found && other != outer && strings.EqualFold(other, outer) {
			return nil, problemf(ProblemAmbiguousField, "The field %q is there twice, in different case.", outer)
		}
	}
	if nested {
		return findMember(value, inner)
	}
	if string(value) == "null" {
		return nil, nil
	}
	return value, nil
}

func skipSpace(text []byte) []byte { return bytes.TrimLeft(text, " \t\r\n") }

func skipComma(text []byte) []byte { return bytes.TrimLeft(text, ", \t\r\n") }
