package journal

import (
	"bytes"
	"strings"
	"testing"

	"github.com/dedup/dedup/internal/record"
)

// An attempt that has taken over a journal may still find its own Create, if that arrives after the journal is gone.
func TestALateCreateWithAShorterFingerprintIsNotPatched(t *testing.T) {
	owner, content := record.NewNonce(), record.Fingerprint(strings.Repeat("c", 16))
	created := record.Journal{Owner: owner, Fingerprint: content}.Encode()
	like := callFrame{owner, content.At(content)}.AppendFront(nil, 2)
	if v := versionOf(created, like); v.pieces != nil || !bytes.Equal(v.whole(), created) {
		t.Errorf("the version is %q", v)
	}
}
