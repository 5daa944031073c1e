// CHECK-LABEL: @three_behind
// CHECK-NEXT: "anychip.attention"(%arg0, %arg0, %arg0, %arg1) {scale = 1.000000e+00 : f64, window = 3 : i64}
!q = !torch.vtensor<[2,1,8,4],f32>
!row = !torch.vtensor<[8],si64>
!column = !torch.vtensor<[8,1],si64>
!square = !torch.vtensor<[8,8],i1>
!padding = !torch.vtensor<[2,1,1,8],i1>
!mask = !torch.vtensor<[2,1,8,8],i1>
func.func @three_behind(%q: !q, %padding: !padding) -> !q {
  %none = torch.constant.none
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %3 = torch.constant.int 3
  %8 = torch.constant.int 8
  %key = torch.aten.arange.start_step %0, %8, %1, %none, %none, %none, %none : !torch.int, !torch.int, !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !row
  %query = torch.aten.unsqueeze %key, %1 : !row, !torch.int -> !column
  %edge = torch.aten.sub.Scalar %query, %3, %1 : !column, !torch.int, !torch.int -> !column
  %near = torch.aten.gt.Tensor %key, %edge : !row, !column -> !square
  %mask = torch.aten.logical_and %near, %padding : !square, !padding -> !mask
  %r = torch.operator "anychip.attention"(%q, %q, %q, %mask) {scale = 1.0} : (!q, !q, !q, !mask) -> !q
  return %r : !q
}

// -----
// CHECK-LABEL: @only_later_keys
// CHECK-NOT: window
!q = !torch.vtensor<[2,1,8,4],f32>
!row = !torch.vtensor<[8],si64>
!column = !torch.vtensor<[8,1],si64>
!square = !torch.vtensor<[8,8],i1>
func.func @only_later_keys(%q: !q) -> !q {
  %none = torch.constant.none
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %8 = torch.constant.int 8
  %key = torch.aten.arange.start_step %0, %8, %1, %none, %none, %none, %none : !torch.int, !torch.int, !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !row
  %query = torch.aten.unsqueeze %key, %1 : !row, !torch.int -> !column
  %later = torch.aten.gt.Tensor %key, %query : !row, !column -> !square
  %r = torch.operator "anychip.attention"(%q, %q, %q, %later) {scale = 1.0} : (!q, !q, !q, !square) -> !q
  return %r : !q
}
