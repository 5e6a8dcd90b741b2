package record

import (
	"crypto/sha256"
	"encoding/base64"
	"regexp"
	"strings"
)

// A Kind keeps one method's records apart from another's.
type Kind byte

// The kinds of key.
const (
	KindLock    Kind = 'l'
	KindToken   Kind = 't'
	KindDo      Kind = 'd'
	KindJournal Kind = 'j'
	KindState   Kind = 's'
	KindProbe   Kind = 'p' // Ping reads one key, which is never written, and Ready writes random ones
)

// A Prefix starts the stored keys of one namespace.
type Prefix string

// PrefixOf returns the prefix of a namespace, which must be valid.
func PrefixOf(namespace string) Prefix {
	// A store's keys must start with a letter or a digit. No namespace has a colon,
	// so the longer form cannot collide with the prefix of another namespace.
	if strings.ContainsAny(namespace[:1], "_.-") {
		return Prefix("0:" + namespace + ":")
	}
	return Prefix(namespace + ":")
}

// Key returns the stored key. It hashes the caller's key, so that any bytes work on any store, and the store sees no secret.
func (p Prefix) Key(k Kind, key string) string {
	sum := sha256.Sum256([]byte(key))
	b := append(make([]byte, 0, 96), p...)
	b = append(b, byte(k), ':')
	return string(base64.RawURLEncoding.AppendEncode(b, sum[:16]))
}

// CallKeys are the stored keys of one call.
type CallKeys struct {
	Record  string
	Journal string // empty for a lock
}

// CallKeys returns the stored keys for the key of a Do.
func (p Prefix) CallKeys(key string) CallKeys {
	work := p.Key(KindDo, key)
	return CallKeys{work, JournalKeyOf(work)}
}

var (
	storedKey     = regexp.MustCompile(`^((?:0:)?[\w.-]{1,64}:)([a-z])(:[\w-]{22})$`)
	storedTaskKey = regexp.MustCompile(`^(?:0:)?[\w.-]{1,64}:k/t[\w-]{8}\.[\w-]{22}$`)
)

// IsStored reports whether text has the form of a stored key, of any kind and namespace.
func IsStored(text string) bool {
	return storedKey.MatchString(text) || storedTaskKey.MatchString(text)
}

// Parse is given the stored key of a Do, of its journal or of a lock. It reports false for any other text, also of another namespace.
func (p Prefix) Parse(stored string) (_ CallKeys, ok bool) {
	match := storedKey.FindStringSubmatch(stored)
	if match == nil || Prefix(match[1]) != p {
		return CallKeys{}, false
	}
	switch kind, hash := Kind(match[2][0]), match[3]; kind {
	case KindLock:
		return CallKeys{Record: stored}, true
	case KindDo, KindJournal:
		work := string(p) + string(KindDo) + hash
		return CallKeys{work, JournalKeyOf(work)}, true
	}
	return CallKeys{}, false
}

// suffixSize is the size of what follows the prefix in a stored key: a kind, a colon and a hash.
const suffixSize = 1 + 1 + hashLength

// PrefixIn returns the prefix of a stored key. It is quick, and looks only at the key's punctuation.
func PrefixIn(stored string) (_ Prefix, ok bool) {
	size := len(stored) - suffixSize
	if size < 1 || stored[size-1] != ':' || stored[size+1] != ':' {
		return taskPrefixIn(stored)
	}
	return Prefix(stored[:size]), true
}

// JournalKeyOf is given the stored key of a Do, and returns that of its journal.
func JournalKeyOf(work string) string {
	kind := len(work) - suffixSize
	return work[:kind] + string(KindJournal) + work[kind+1:]
}

// WorkKeyOf returns the stored key of the [Work] whose holder writes a journal or a task, or "" for a key of another kind.
func WorkKeyOf(stored string) string {
	prefix, ok := PrefixIn(stored)
	if !ok {
		return ""
	}
	if _, isTask := taskPrefixIn(stored); isTask {
		return ClaimKeyOf(stored)
	}
	if Kind(stored[len(prefix)]) != KindJournal {
		return ""
	}
	return string(prefix) + string(KindDo) + stored[len(prefix)+1:]
}
