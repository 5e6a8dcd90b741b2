package digest

import (
	"bytes"
	"net/url"
	"strings"
)

// parseURLEncoded returns what url.ParseQuery does, at a third of its cost.
// It leaves a malformed form to that function, which decides what is left of one.
func parseURLEncoded(body []byte) (url.Values, error) {
	form, isWellFormed := parseWellFormed(body)
	if !isWellFormed {
		return url.ParseQuery(string(body))
	}
	return form, nil
}

func parseWellFormed(body []byte) (form url.Values, isWellFormed bool) {
	separators := bytes.Count(body, []byte("&"))
	if bytes.IndexByte(body, ';') >= 0 || !allowsSeparators(separators) {
		return nil, false
	}
	expected := min(separators, len(body)/16) + 1 // separators with nothing between them must not buy much room
	form = make(url.Values, expected)
	firstValues := make([]string, 0, expected) // most names have one value, and share this array
	var texts unescaper
	texts.all.Grow(len(body))
	for pair := range bytes.SplitSeq(body, []byte("&")) {
		if len(pair) == 0 {
			continue
		}
		escapedName, escapedValue, _ := bytes.Cut(pair, []byte("="))
		name, isValidName := texts.unescape(escapedName)
		value, isValidValue := texts.unescape(escapedValue)
		if !isValidName || !isValidValue {
			return nil, false
		}
		if earlier, isRepeated := form[name]; isRepeated {
			form[name] = append(earlier, value)
			continue
		}
		firstValues = append(firstValues, value)
		end := len(firstValues)
		form[name] = firstValues[end-1 : end : end]
	}
	return form, true
}

// allowsSeparators asks net/url whether a form may have so many fields, since GODEBUG can change its limit.
func allowsSeparators(count int) bool {
	_, err := url.ParseQuery(strings.Repeat("&", count))
	return err == nil
}

// An unescaper is url.QueryUnescape for the many texts of a form, which it keeps in one allocation.
type unescaper struct {
	all   strings.Builder
	chunk [256]byte // to fill this is quicker than to write to the Builder byte by byte
}

func (u *unescaper) unescape(escaped []byte) (text string, isValid bool) {
	start := u.all.Len()
	for at := 0; at < len(escaped); {
		size := 0
		for ; size < len(u.chunk) && at < len(escaped); size++ {
			c := escaped[at]
			at++
			switch c {
			case '+':
				c = ' '
			case '%':
				decoded := hexByte(byteAt(escaped, at), byteAt(escaped, at+1))
				if decoded < 0 {
					return "", false
				}
				c = byte(decoded)
				at += 2
			}
			u.chunk[size] = c
		}
		u.all.Write(u.chunk[:size])
	}
	return u.all.String()[start:], true
}
