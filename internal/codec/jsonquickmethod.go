package codec

import (
	"bytes"
	"encoding"
	"encoding/json"
	"reflect"
	"slices"
	"unicode/utf8"

	"github.com/dedup/dedup/internal/marshaler"
)

// This file is the quick check for a type with its own marshaler, such as a UUID or a decimal. Only running its methods
// tells what they keep. They are called directly, since encoding/json costs several times as much as they do.

// keepsMarshaler is keeps for a value that declares the method m.
func (p place) keepsMarshaler(m *marshaler.Method, v reflect.Value) bool {
	// JSON calls a method with a pointer receiver only if it has the value's address.
	if !v.CanAddr() && !v.Type().Implements(m.Interface) {
		return false
	}
	if v.Type() == rawMessageType {
		return p.keepsJSON(v.Bytes())
	}
	written, err := callMarshaler(pointerTo(v))
	if err != nil || m == marshaler.JSON && !p.keepsJSON(written) {
		return false
	}
	if p.inAny {
		return true // No unmarshaler runs there.
	}
	// A marshaler may use its buffer again, and an unmarshaler may change the bytes that it is given.
	written = bytes.Clone(written)
	replay := reflect.New(v.Type()).Interface()
	isRead := callUnmarshaler(m, replay, bytes.Clone(written))
	if !isRead {
		return false
	}
	rewritten, err := callMarshaler(replay)
	return err == nil && bytes.Equal(written, rewritten)
}

// keepsJSON reports whether the JSON that a marshaler has written is certain to be readable in this place.
func (p place) keepsJSON(data []byte) bool {
	isShallow := len(data) <= maxOwnDepth || bytes.Count(data, []byte("["))+bytes.Count(data, []byte("{")) <= maxOwnDepth
	return isShallow && (!p.inAny || floatsKeep(data))
}

// callMarshaler returns the JSON or the text that an unmarshaler would be given for what pointer points to.
func callMarshaler(pointer any) ([]byte, error) {
	self, writesJSON := pointer.(json.Marshaler)
	if !writesJSON {
		return pointer.(encoding.TextMarshaler).MarshalText()
	}
	data, err := self.MarshalJSON()
	if slices.ContainsFunc(data, mayBeRewritten) {
		return json.Marshal(pointer)
	}
	return data, err
}

// mayBeRewritten reports whether JSON may change c in what a marshaler has written. It takes out
// white space, and escapes three characters of HTML and two line separators of Unicode.
func mayBeRewritten(c byte) bool {
	return c <= ' ' || c == '<' || c == '>' || c == '&' || c >= utf8.RuneSelf
}

// callUnmarshaler reports whether JSON would read written by the method that is the reverse of m, and that has succeeded.
func callUnmarshaler(m *marshaler.Method, pointer any, written []byte) bool {
	switch self := pointer.(type) {
	case json.Unmarshaler:
		// For a null, JSON would clear a pointer to the value, and call no method.
		return m == marshaler.JSON && string(written) != "null" && self.UnmarshalJSON(written) == nil
	case encoding.TextUnmarshaler:
		return m == marshaler.Text && self.UnmarshalText(written) == nil
	}
	return false
}
