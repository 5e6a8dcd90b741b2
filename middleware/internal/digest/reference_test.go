package digest

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// A reference makes the canonical form of JSON as doc.go defines it, in the simplest way and with no care for speed.
type reference struct {
	ignoresCaseVariants, hasCaseVariants bool
}

// encode is given valid JSON.
func (r *reference) encode(text []byte) []byte {
	text = bytes.TrimSpace(text)
	switch text[0] {
	case 't', 'f', 'n':
		return []byte{text[0]}
	case '"':
		mark, content := referenceString(string(text))
		return appendSized([]byte{mark}, content)
	case '[':
		var elements []json.RawMessage
		_ = json.Unmarshal(text, &elements)
		data := []byte{'['}
		for _, element := range elements {
			data = append(data, r.encode(element)...)
		}
		return append(data, ']')
	case '{':
		return r.encodeObject(text)
	default:
		return appendSized([]byte{'#'}, referenceNumber(string(text)))
	}
}

func (r *reference) encodeObject(text []byte) []byte {
	type pair struct{ name, folded, value string }
	var pairs []pair
	decoder := json.NewDecoder(bytes.NewReader(text))
	_, _ = decoder.Token()
	for decoder.More() {
		start := decoder.InputOffset()
		_, _ = decoder.Token()
		name := bytes.TrimLeft(text[start:decoder.InputOffset()], ", \t\r\n")
		var value json.RawMessage
		_ = decoder.Decode(&value)
		_, content := referenceString(string(name))
		pairs = append(pairs, pair{string(r.encode(name)), strings.Map(lowestCase, content), string(r.encode(value))})
	}

	// Only the texts of names are compared here, and not the marks before them.
	hasVariants := false
	for _, a := range pairs {
		otherName := slices.ContainsFunc(pairs, func(b pair) bool { return b.folded == a.folded && b.name[1:] != a.name[1:] })
		otherValue := slices.ContainsFunc(pairs, func(b pair) bool { return b.folded == a.folded && b.value != a.value })
		hasVariants = hasVariants || otherName && otherValue
	}
	var hashed string
	if hasVariants && !r.ignoresCaseVariants {
		r.hasCaseVariants = true
		hashed = "c"
		slices.SortStableFunc(pairs, func(a, b pair) int { return strings.Compare(a.folded, b.folded) })
	} else {
		slices.SortStableFunc(pairs, func(a, b pair) int { return strings.Compare(a.name, b.name) })
	}
	for _, p := range pairs {
		hashed += p.name + p.value
	}
	hash := sha256.Sum256([]byte(hashed))
	return append([]byte{'{'}, hash[:]...)
}

func lowestCase(r rune) rune {
	lowest := r
	for other := unicode.SimpleFold(r); other != r; other = unicode.SimpleFold(other) {
		lowest = min(lowest, other)
	}
	return lowest
}

// anEscape takes a whole surrogate pair if it can. Its group is half of one.
var anEscape = regexp.MustCompile(`(?i)\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f])|\\.`)

func referenceString(quoted string) (mark byte, content string) {
	found := anEscape.FindAllStringSubmatch(quoted, -1)
	if len(found) == 0 {
		return 's', quoted[1 : len(quoted)-1]
	}
	if !utf8.ValidString(quoted) || slices.ContainsFunc(found, func(groups []string) bool { return groups[1] != "" }) {
		return 'r', quoted
	}
	_ = json.Unmarshal([]byte(quoted), &content)
	return 's', content
}

var aNumber = regexp.MustCompile(`^(-?)(\d+)\.?(\d*)[eE]?(.*)$`)

func referenceNumber(number string) string {
	groups := aNumber.FindStringSubmatch(number)
	sign, whole, fraction, written := groups[1], groups[2], groups[3], groups[4]
	exponent, err := strconv.ParseInt(written, 10, 32)
	if err != nil && written != "" {
		return number
	}
	digits := strings.TrimLeft(whole+fraction, "0")
	significant := strings.TrimRight(digits, "0")
	if significant == "" {
		return "0"
	}
	return fmt.Sprint(sign, significant, "e", exponent+int64(len(digits)-len(significant)-len(fraction)))
}
