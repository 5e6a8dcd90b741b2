package sqlite

import (
	"context"
	"fmt"
	"os"

	"github.com/dedup/dedup/backend"
)

// A fileSystem says what the store must know of one. The zero value stands for a local disk, or for an unknown kind.
type fileSystem struct {
	name     string
	isRemote bool // the store refuses it
	risk     string
}

// Audit implements [backend.Auditor].
func (s *store) Audit(context.Context) ([]backend.Finding, error) {
	var findings []backend.Finding
	path := s.db.files[0].path
	if system := fileSystemOf(path); system.risk != "" {
		findings = append(findings, backend.Finding{Risk: fmt.Sprintf("%s is on %s, %s", path, system.name, system.risk)})
	}
	for _, file := range s.db.files {
		info, err := os.Stat(file.path)
		if err != nil {
			return findings, err
		}
		if isOpenToAll(info) {
			risk := fmt.Sprintf("%s has the mode %#o, which opens the records to every user of this host", file.path, info.Mode().Perm())
			findings = append(findings, backend.Finding{Risk: risk, Severe: true})
		}
	}
	return findings, nil
}
