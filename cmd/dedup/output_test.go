//go:build unix

package main

import (
	"context"
	"encoding/json"
	"errors"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/internal/cmdtest"
)

// unprintable has C0 and C1 controls, DEL, bidi and other format characters, one of which
// takes two escapes in JSON, and the separators of lines and paragraphs.
const unprintable = "\x1b\r\x7f\u0085\u009b\u00ad\u200b\u202e\u2066\ufeff\U000e0041\u2028\u2029"

// garbledStore stands for a server whose own words reach the findings, the log and the errors.
type garbledStore struct{ *memory.Store }

var _ backend.Auditor = garbledStore{}

func (garbledStore) Audit(context.Context) ([]backend.Finding, error) {
	return []backend.Finding{{Risk: "café" + unprintable, Severe: true}, {Risk: "café\x7f", Severe: true}}, nil
}

func (garbledStore) Create(context.Context, string, []byte, time.Duration) ([]byte, error) {
	return nil, errors.New("café" + unprintable)
}

func init() {
	backend.Register("garbled", func(context.Context, *backend.URL) (backend.Store, error) {
		return garbledStore{memory.New(memory.Options{})}, nil
	})
}

func TestNoOutputActsOnATerminal(t *testing.T) {
	t.Parallel()
	for _, args := range [][]string{
		{"check"},
		{"inspect", "--key=k"},
		{"inspect", "café" + unprintable + "\x9b"},
		{"run", "--url", testStore, "--key=k", "--retention=1h", "./café" + unprintable + "\x9b"},
	} {
		for _, format := range []string{"--json=false", "--json"} {
			p := cmdtest.Start(t, "garbled://", append([]string{format}, args...)...)
			_, stdout := p.Finish()
			all := stdout + p.Log.String()
			if strings.ContainsAny(all, unprintable) || !utf8.ValidString(all) || !strings.Contains(all, "café") {
				t.Errorf("dedup %q printed %q", p.Args[1:], all)
			}
		}
	}
}

func TestEscapedJSONDecodesToTheSameText(t *testing.T) {
	t.Parallel()
	p := cmdtest.Start(t, "garbled://", "check", "--json")
	_, stdout := p.Finish()
	var report struct{ Findings []string }
	must(t, json.Unmarshal([]byte(stdout), &report))

	p = cmdtest.Start(t, "garbled://", "inspect", "--key=k", "--json")
	p.Finish()
	var logged struct{ Finding string }
	must(t, json.NewDecoder(&p.Log).Decode(&logged))

	if want := "café" + unprintable; report.Findings[0] != want || logged.Finding != want {
		t.Errorf("the report has %q and the log %q, want %q", report.Findings[0], logged.Finding, want)
	}
}
