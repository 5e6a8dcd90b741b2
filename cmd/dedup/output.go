package main

import (
	"fmt"
	"io"
	"os"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// All that dedup itself prints goes through these, since it may quote a store or an application.
// The command of `dedup run` has the real streams.
var stdout, stderr io.Writer = escapingWriter{os.Stdout}, escapingWriter{os.Stderr}

// An escapingWriter lets nothing through that could act on a terminal or disguise a line: no control
// character but the newline, and no format character, such as one that reverses the text.
//
// It uses JSON's escapes. JSON has such characters only inside strings, so it decodes as before.
// Each Write must hold whole characters.
type escapingWriter struct{ to io.Writer }

func (w escapingWriter) Write(text []byte) (int, error) {
	escaped := make([]byte, 0, len(text))
	for rest := text; len(rest) > 0; {
		r, size := utf8.DecodeRune(rest)
		switch {
		case r == utf8.RuneError && size == 1: // not UTF-8, and so not in JSON
			escaped = fmt.Appendf(escaped, `\x%02x`, rest[0])
		case r == '\n' || unicode.IsPrint(r):
			escaped = append(escaped, rest[:size]...)
		default:
			for _, unit := range utf16.AppendRune(nil, r) {
				escaped = fmt.Appendf(escaped, `\u%04x`, unit)
			}
		}
		rest = rest[size:]
	}
	if _, err := w.to.Write(escaped); err != nil {
		return 0, err
	}
	return len(text), nil
}
