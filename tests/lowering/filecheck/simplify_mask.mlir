// CHECK-LABEL: @causal_and_padding
// CHECK-NEXT: "anychip.attention"(%arg0, %arg0, %arg0, %arg1) {causal = true, scale = 1.000000e+00 : f64}
!q = !torch.vtensor<[2,1,8,4],f32>
!row = !torch.vtensor<[8],si64>
!column = !torch.vtensor<[8,1],si64>
!square = !torch.vtensor<[8,8],i1>
!padding = !torch.vtensor<[2,1,1,8],i1>
!mask = !torch.vtensor<[2,1,8,8],i1>
func.func @causal_and_padding(%q: !q, %padding: !padding) -> !q {
  %none = torch.constant.none
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %8 = torch.constant.int 8
  %key = torch.aten.arange.start_step %0, %8, %1, %none, %none, %none, %none : !torch.int, !torch.int, !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !row
  %query = torch.aten.unsqueeze %key, %1 : !row, !torch.int -> !column
  %triangle = torch.aten.le.Tensor %key, %query : !row, !column -> !square
  %mask = torch.aten.logical_and %triangle, %padding : !square, !padding -> !mask
  %r = torch.operator "anychip.attention"(%q, %q, %q, %mask) {causal = false, scale = 1.0} : (!q, !q, !q, !mask) -> !q
  return %r : !q
}

// -----
// CHECK-LABEL: @without_the_diagonal
// CHECK: torch.aten.lt.Tensor
// CHECK: {causal = false, scale = 1.000000e+00 : f64}
!q = !torch.vtensor<[2,1,8,4],f32>
!row = !torch.vtensor<[8],si64>
!column = !torch.vtensor<[8,1],si64>
!square = !torch.vtensor<[8,8],i1>
!padding = !torch.vtensor<[2,1,1,8],i1>
!mask = !torch.vtensor<[2,1,8,8],i1>
func.func @without_the_diagonal(%q: !q, %padding: !padding) -> !q {
  %none = torch.constant.none
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %8 = torch.constant.int 8
  %key = torch.aten.arange.start_step %0, %8, %1, %none, %none, %none, %none : !torch.int, !torch.int, !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !row
  %query = torch.aten.unsqueeze %key, %1 : !row, !torch.int -> !column
  %triangle = torch.aten.lt.Tensor %key, %query : !row, !column -> !square
  %mask = torch.aten.logical_and %triangle, %padding : !square, !padding -> !mask
  %r = torch.operator "anychip.attention"(%q, %q, %q, %mask) {causal = false, scale = 1.0} : (!q, !q, !q, !mask) -> !q
  return %r : !q
}
