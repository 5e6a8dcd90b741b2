package digest

import (
	"crypto/sha256"
	"io"
	"maps"
	"mime"
	"mime/multipart"
	"slices"
)

// A form is a parsed body of either encoding.
type form struct {
	values map[string][]string
	files  map[string][]file
}

// A file is an upload. Its content is in the body, unless package multipart has parsed that.
type file struct {
	name    string // as it was sent
	content []byte
	parsed  *multipart.FileHeader
}

func formOf(parsed *multipart.Form) form {
	f := form{values: parsed.Value, files: make(map[string][]file, len(parsed.File))}
	for name, headers := range parsed.File {
		files := make([]file, len(headers))
		for i, header := range headers {
			// header.Filename lacks the folders.
			_, disposition, _ := mime.ParseMediaType(header.Header.Get("Content-Disposition"))
			files[i] = file{name: disposition["filename"], parsed: header}
		}
		f.files[name] = files
	}
	return f
}

func appendForm(data []byte, f form) (_ []byte, err error) {
	data = appendValues(data, f.values)
	for _, name := range slices.Sorted(maps.Keys(f.files)) {
		files := f.files[name]
		data = appendSized(data, name)
		data = appendCount(data, len(files))
		data, err = appendFiles(data, files)
		if err != nil {
			return nil, err
		}
	}
	return data, nil
}

// appendFiles appends the name of each file, and the hash of its content.
func appendFiles(data []byte, files []file) ([]byte, error) {
	for _, f := range files {
		hash, err := f.sum()
		if err != nil {
			return nil, err
		}
		data = appendSized(append(data, 'u'), f.name)
		data = append(data, hash...)
	}
	return data, nil
}

func (f file) sum() ([]byte, error) {
	if f.parsed == nil {
		return sum(f.content), nil
	}
	content, err := f.parsed.Open()
	if err != nil {
		return nil, err
	}
	defer content.Close()
	hash := sha256.New()
	// io.Copy would allocate 32 KiB for each file, however small.
	_, err = io.CopyBuffer(hash, content, make([]byte, min(f.parsed.Size+1, 32<<10)))
	return hash.Sum(nil), err
}
