package deduphttp

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"io"
	"maps"
	"mime"
	"mime/multipart"
	"net/http"
	"slices"
	"strings"
)

// Digests are part of the stored format: a change turns retries into mismatches.

// digest is the same for all spellings of a payload, and differs otherwise.
func (p *payload) digest() ([]byte, error) {
	data := appendValues(appendSized(nil, p.rawQuery), p.query)
	if rest := p.remainder(); len(rest) > 0 {
		data = appendValues(append(data, 'x'), rest) // no kind of body has this letter
	}
	data = append(data, byte(p.kind))
	switch p.kind {
	case bodyForm:
		data = appendValues(data, p.form.Value)
		for _, name := range slices.Sorted(maps.Keys(p.form.File)) {
			var err error
			if data, err = appendFiles(appendCount(appendSized(data, name), len(p.form.File[name])), p.form.File[name]); err != nil {
				return nil, err
			}
		}
	case bodyJSON:
		return sum(p.appendMediaType(data), p.canonicalJSON(p.body)), nil
	case bodyOpaque:
		data = p.appendOpaque(p.appendMediaType(data))
	}
	return sum(data), nil
}

// canonicalJSON takes the body, or a value in it.
func (p *payload) canonicalJSON(text []byte) []byte {
	e := newJSONEncoder(text)
	e.ignoresTwins = p.ignoresTwins
	e.encode(text)
	p.hasTwins = p.hasTwins || e.hasTwins
	return e.data
}

// withHeaders returns digest itself if there are no names.
func withHeaders(digest []byte, r *http.Request, names []string) []byte {
	if len(names) == 0 {
		return digest
	}
	values := map[string][]string{}
	for _, name := range names {
		lines := r.Header[name]
		if name == "Host" { // which net/http takes out of the headers
			lines = []string{strings.ToLower(r.Host)}
		}
		// A proxy may join the lines of a header with commas.
		for _, line := range lines {
			for value := range strings.SplitSeq(line, ",") {
				values[name] = append(values[name], strings.Trim(value, " \t"))
			}
		}
	}
	return sum(appendValues(appendSized([]byte{'h'}, digest), values))
}

// appendValues keeps the order among the values of one name, which handlers see.
func appendValues(data []byte, values map[string][]string) []byte {
	data = appendCount(data, len(values))
	for _, name := range slices.Sorted(maps.Keys(values)) {
		data = appendCount(appendSized(data, name), len(values[name]))
		for _, value := range values[name] {
			data = appendSized(data, value)
		}
	}
	return data
}

func appendFiles(data []byte, files []*multipart.FileHeader) ([]byte, error) {
	for _, header := range files {
		file, err := header.Open()
		if err != nil {
			return nil, err
		}
		hash := sha256.New()
		// io.Copy would allocate 32 KiB for each file, however small.
		_, err = io.CopyBuffer(hash, file, make([]byte, min(header.Size+1, 32<<10)))
		if _ = file.Close(); err != nil {
			return nil, err
		}
		// header.Filename lacks the folders.
		_, disposition, _ := mime.ParseMediaType(header.Header.Get("Content-Disposition"))
		data = hash.Sum(appendSized(append(data, 'u'), disposition["filename"]))
	}
	return data, nil
}

func (p *payload) appendMediaType(data []byte) []byte {
	return appendValues(appendSized(data, p.mediaType), p.otherParams())
}

// appendOpaque leaves out the boundary of any multipart body.
func (p *payload) appendOpaque(data []byte) []byte {
	boundary := p.boundary()
	if boundary == "" {
		return appendSized(data, p.body)
	}
	for part := range bytes.SplitSeq(p.body, []byte("--"+boundary)) {
		data = appendSized(data, part)
	}
	return data
}

func appendCount(data []byte, count int) []byte { return binary.AppendUvarint(data, uint64(count)) }

func appendText[T string | []byte](data []byte, text T) []byte {
	return appendSized(append(data, 's'), text)
}

func appendTexts(data []byte, texts []string) []byte {
	for _, text := range texts {
		data = appendText(data, text)
	}
	return data
}

func sum(pieces ...[]byte) []byte {
	hash := sha256.New()
	for _, piece := range pieces {
		hash.Write(piece)
	}
	return hash.Sum(nil)
}
