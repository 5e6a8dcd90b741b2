package digest

import "bytes"

// sumWhole returns the digest for the scope [WholePayload].
func (p *payload) sumWhole() ([]byte, error) {
	data := appendSized(nil, p.rawQuery)
	data = appendValues(data, p.query)
	if rest := p.remainder(); len(rest) > 0 {
		data = appendValues(append(data, 'x'), rest) // no kind of body has this letter
	}
	data = append(data, byte(p.kind))
	switch p.kind {
	case bodyForm:
		var err error
		data, err = appendForm(data, p.form)
		if err != nil {
			return nil, err
		}
	case bodyJSON:
		return sum(p.appendMediaType(data), p.canonical), nil
	case bodyOpaque:
		data = p.appendMediaType(data)
		if p.boundary() == "" {
			return sum(appendCount(data, len(p.body)), p.body), nil // which spares a copy of the body
		}
		data = p.appendPieces(data)
	}
	return sum(data), nil
}

func (p *payload) appendMediaType(data []byte) []byte {
	data = appendSized(data, p.mediaType)
	return appendValues(data, p.otherParams())
}

// appendPieces appends a multipart body byte for byte, but without its boundary, which is new in each try.
func (p *payload) appendPieces(data []byte) []byte {
	for piece := range bytes.SplitSeq(p.body, []byte("--"+p.boundary())) {
		data = appendSized(data, piece)
	}
	return data
}
