package mysql

import (
	"errors"
	"fmt"
	"strings"

	"github.com/dedup/dedup/backend/internal/sqlstore"
	"github.com/dedup/dedup/backend/storekit"
)

// This file has the expressions for a call's values, which depend on whether the call has a [storekit.Patch].

var errOverPacket = errors.New("the value would be larger than the server's max_allowed_packet")

// comparedPart is the part of the row's value that must equal op.Old.
func comparedPart(op *storekit.Op) string {
	if op.Patch == nil {
		return "value"
	}
	return fmt.Sprintf("LEFT(value,%d)", len(op.Old))
}

func matchesOld(op *storekit.Op) string { return comparedPart(op) + " = " + bytesLiteral(op.Old) }

// answeringPart is what a transaction reads of the row's value. A patch that matches needs only the head.
func answeringPart(op *storekit.Op) string {
	if op.Patch == nil {
		return "value"
	}
	return "IF(" + matchesOld(op) + "," + comparedPart(op) + ",value)"
}

// newValue is what a Swap or a Delete writes.
func newValue(op *storekit.Op) string {
	if op.Patch == nil || op.Kind == storekit.Delete {
		return bytesLiteral(op.Value)
	}
	parts := []string{bytesLiteral(op.Value)}
	for _, segment := range sqlstore.SegmentsOf(op) {
		parts = append(parts, fmt.Sprintf("SUBSTRING(value,%d,%d)", segment.Start, segment.Length))
		if len(segment.Insert) > 0 {
			parts = append(parts, bytesLiteral(segment.Insert))
		}
	}
	// Without a strict sql_mode, a result above max_allowed_packet is NULL, which would delete the record. The overflow fails the call instead.
	return "COALESCE(CONCAT(" + strings.Join(parts, ",") + "), ~0 + LENGTH(value))"
}

func hasPatch(op *storekit.Op) bool { return op.Patch != nil }
