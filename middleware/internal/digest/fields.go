package digest

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"strings"
)

// A FieldError means that a request does not have exactly one value for a named field. Its text is for the client.
type FieldError struct {
	IsAmbiguous bool // otherwise the field is missing
	text        string
}

func (e *FieldError) Error() string { return e.text }

func ambiguous(name, how string) *FieldError {
	return &FieldError{IsAmbiguous: true, text: fmt.Sprintf("The field %q %s.", name, how)}
}

// sumFields returns the digest for the scope [NamedFields].
func (p *payload) sumFields(names []string) ([]byte, error) {
	hash := sha256.New()
	for _, name := range names {
		values, err := p.field(name)
		if err != nil {
			return nil, err
		}
		hash.Write(appendCount(appendSized(nil, name), len(values)))
		hash.Write(values)
	}
	return hash.Sum(nil), nil
}

// field returns the encoded values of a field, from the body or else the query. If the two disagree it fails,
// since it cannot know which of them the handler will take.
func (p *payload) field(name string) ([]byte, error) {
	query := p.query[name]
	inQuery := appendTexts(nil, query)
	inBody, err := appendFiles(appendTexts(nil, p.form.values[name]), p.form.files[name])
	agree := bytes.Equal(inBody, inQuery)
	if p.kind == bodyJSON {
		var member []byte
		member, err = findMember(p.body, name)
		if member != nil {
			inBody = p.encoder.encode(member)
			agree = spellsValues(query, member)
		}
	}
	switch {
	case err != nil:
		return nil, err
	case inBody == nil && inQuery == nil:
		return nil, p.missing(name)
	case inBody == nil:
		return inQuery, nil
	case inQuery != nil && !agree:
		return nil, ambiguous(name, "differs between the body and the query")
	}
	return inBody, nil
}

// spellsValues reports whether the values of a name in the query say what a JSON value
// does. A query has no types, and repeats the name for an array.
func spellsValues(query []string, value []byte) bool {
	if value[0] != '[' {
		return len(query) == 1 && spells(query[0], value)
	}
	for _, element := range children(value) {
		if len(query) == 0 || !spells(query[0], element) {
			return false
		}
		query = query[1:]
	}
	return len(query) == 0
}

// spells reports whether one value in a query says what a JSON value does.
func spells(text string, value []byte) bool {
	switch value[0] {
	case '{', '[', 'n': // a query has no way to say these
		return false
	case '"':
		unquoted, lossless := appendUnquoted(nil, value)
		return lossless && string(unquoted) == text
	}
	// A number or a boolean. JSON would allow white space around it, but a handler's strconv does not.
	if !validJSON([]byte(text)) || strings.ContainsAny(text, " \t\r\n") {
		return false
	}
	isNumber := func(first byte) bool { return first == '-' || isDigit(first) }
	if isNumber(text[0]) && isNumber(value[0]) {
		return bytes.Equal(appendNumber(nil, []byte(text)), appendNumber(nil, value))
	}
	return text == string(value)
}

func (p *payload) missing(name string) *FieldError {
	var because string
	switch {
	case p.kind == bodyOpaque && p.claimsJSON():
		because = ": the body is not valid JSON"
	case p.kind == bodyOpaque:
		because = ": the body is neither JSON nor a well-formed form"
	case p.rawQuery != "":
		because = ": the query is malformed"
	}
	return &FieldError{text: fmt.Sprintf("The field %q is missing%s.", name, because)}
}

// findMember returns the value at a name or at a dotted path in valid JSON, or nil if
// that is missing or null. A name with a dot in it goes before the path that it spells.
func findMember(text []byte, path string) ([]byte, error) {
	value, err := lookUp(text, path)
	outer, inner, nested := strings.Cut(path, ".")
	if nested && value == nil && err == nil {
		value, err = lookUp(text, outer)
		if value != nil {
			return findMember(value, inner)
		}
	}
	if string(value) == "null" {
		return nil, nil
	}
	return value, err
}

// lookUp returns the last member of that name, as encoding/json does, or nil if there is none.
func lookUp(object []byte, name string) (found []byte, err error) {
	if object[0] != '{' {
		return nil, nil
	}
	var unquoted []byte
	want := []byte(name)
	inOtherCase := false
	for token, value := range children(object) {
		var lossless bool
		unquoted, lossless = appendUnquoted(unquoted[:0], token)
		switch {
		case !lossless:
		case bytes.Equal(unquoted, want):
			found = value
		case bytes.EqualFold(unquoted, want):
			inOtherCase = true
		}
	}
	if found != nil && inOtherCase { // encoding/json would take either
		return nil, ambiguous(name, "is there twice, in different case")
	}
	return found, nil
}
