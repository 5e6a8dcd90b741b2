package brokertest

import (
	"strings"
	"sync"
)

// A Transcript keeps what a consumer logs.
type Transcript struct {
	mu   sync.Mutex
	text strings.Builder
}

// Write adds a line.
func (s *Transcript) Write(line []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.Write(line)
}

// String returns all that was logged.
func (s *Transcript) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.String()
}

// Count says how often a phrase was logged.
func (s *Transcript) Count(phrase string) int { return strings.Count(s.String(), phrase) }
