// Package redact keeps passwords out of messages about a URL.
package redact

import (
	"regexp"
	"strconv"
)

var plainWord = regexp.MustCompile(`^[\w./-]{0,200}$`)

// Quote quotes a name, number or path from a URL. Text with other characters is
// withheld: after a mistyped separator, it may run on into a password.
func Quote(text string) string {
	if !plainWord.MatchString(text) {
		return "(text with unexpected characters)"
	}
	return strconv.Quote(text)
}
