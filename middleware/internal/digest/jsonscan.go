package digest

import "iter"

// This file reads JSON in place. Any client can send a body, so nothing here recurses or
// allocates for each value, as encoding/json does.

// maxJSONDepth is the limit of encoding/json. It is part of the stored format, since a
// deeper body counts byte for byte.
const maxJSONDepth = 10_000

// A token is a kind of thing that a scanner finds. Commas and colons are none.
type token byte

const (
	tokenInvalid token = iota
	tokenEnd           // of a valid text
	tokenName          // of a member, with its quotes
	tokenString        // with its quotes
	tokenNumber
	tokenLiteral // true, false or null
	tokenOpenArray
	tokenCloseArray
	tokenOpenObject
	tokenCloseObject
)

// A scanner cuts a text into tokens, and checks it on the way. It reaches tokenEnd exactly if json.Valid accepts the text.
type scanner struct {
	text       []byte
	start, end int  // of the last token in text
	hasEscapes bool // the last token, if that is a name or a string

	last     token // tokenInvalid before the first
	depth    int
	isObject [maxJSONDepth/64 + 1]uint64 // a bit for each depth
}

// tokenText returns the last token as it was sent.
func (s *scanner) tokenText() []byte { return s.text[s.start:s.end] }

// next must not be called after tokenEnd or tokenInvalid.
func (s *scanner) next() token {
	at, c := nextMark(s.text, s.end)
	wantsName := false
	switch {
	case s.last == tokenInvalid:
	case s.depth == 0 && at == len(s.text):
		return tokenEnd
	case s.depth == 0:
		return tokenInvalid
	case s.last == tokenName:
		if c != ':' {
			return tokenInvalid
		}
		at, c = nextMark(s.text, at+1)
	case c == '}' && s.isInObject():
		s.depth--
		return s.found(tokenCloseObject, at, at+1)
	case c == ']' && !s.isInObject():
		s.depth--
		return s.found(tokenCloseArray, at, at+1)
	case s.last == tokenOpenArray:
	case s.last == tokenOpenObject:
		wantsName = true
	case c == ',':
		wantsName = s.isInObject()
		at, c = nextMark(s.text, at+1)
	default:
		return tokenInvalid
	}

	switch {
	case c == '"':
		var end int
		end, s.hasEscapes = endOfString(s.text, at)
		if wantsName {
			return s.found(tokenName, at, end)
		}
		return s.found(tokenString, at, end)
	case wantsName:
		return tokenInvalid
	case c == '-' || isDigit(c):
		return s.found(tokenNumber, at, endOfNumber(s.text, at))
	case c == '{' && s.depth < maxJSONDepth:
		s.depth++
		s.isObject[s.depth>>6] |= 1 << (s.depth & 63)
		return s.found(tokenOpenObject, at, at+1)
	case c == '[' && s.depth < maxJSONDepth:
		s.depth++
		s.isObject[s.depth>>6] &^= 1 << (s.depth & 63)
		return s.found(tokenOpenArray, at, at+1)
	default:
		return s.found(tokenLiteral, at, endOfLiteral(s.text, at))
	}
}

// malformed is the end of a token that is not valid.
const malformed = -1

func (s *scanner) found(kind token, start, end int) token {
	if end == malformed {
		return tokenInvalid
	}
	s.last, s.start, s.end = kind, start, end
	return kind
}

func (s *scanner) isInObject() bool { return s.isObject[s.depth>>6]&(1<<(s.depth&63)) != 0 }

// nextMark skips white space, and returns the byte after it with its position. At the end of text, that byte is 0.
func nextMark(text []byte, at int) (int, byte) {
	for ; at < len(text); at++ {
		if c := text[at]; c > ' ' || !isSpace(c) {
			return at, c
		}
	}
	return at, 0
}

func isSpace(c byte) bool { return c == ' ' || c == '\n' || c == '\t' || c == '\r' }

func skipSpace(text []byte) []byte {
	at, _ := nextMark(text, 0)
	return text[at:]
}

func endOfLiteral(text []byte, start int) int {
	for _, literal := range [...]string{"true", "false", "null"} {
		end := start + len(literal)
		if end <= len(text) && string(text[start:end]) == literal {
			return end
		}
	}
	return malformed
}

// validJSON answers as json.Valid does, whose own stack would take up to 35 times the size of a deep text.
func validJSON(text []byte) bool {
	s := scanner{text: text}
	for {
		kind := s.next()
		if kind == tokenEnd || kind == tokenInvalid {
			return kind == tokenEnd
		}
	}
}

// children yields the values in a valid array, or the names and values in a valid
// object. A name is a string with its quotes, and nil in an array.
func children(text []byte) iter.Seq2[[]byte, []byte] {
	return func(yield func(name, value []byte) bool) {
		s := scanner{text: text}
		s.next() // the opening
		for {
			var name []byte
			kind := s.next()
			if s.depth == 0 {
				return
			}
			if kind == tokenName {
				name = s.tokenText()
				s.next()
			}
			start := s.start
			for s.depth > 1 {
				s.next()
			}
			if !yield(name, text[start:s.end]) {
				return
			}
		}
	}
}
